"""The running epoch, and the saving, checking and loading of a loader's state."""
