"""A name, folder or card becomes a Classifier, tuned for the device."""
