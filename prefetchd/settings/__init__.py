"""What users write: options, config files, sizes and times."""
