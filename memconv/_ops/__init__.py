"""One file for each public function: its checks, its docstring, and one call downwards."""
