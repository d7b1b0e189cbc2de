"""The Lance format: manifests, footers, blobs and indices."""
