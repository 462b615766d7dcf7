"""`ShapeletClassifier` beside aeon's `RDSTClassifier` and tslearn's `LearningShapelets`."""
