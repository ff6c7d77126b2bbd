"""Files that hold other files: tar and zip."""
