"""Data sets: `dataset.open_dataset` reads one of any format, and `batches.Feeder` brings it to the devices."""
