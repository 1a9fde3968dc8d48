"""The OpenVINO IR importer."""
