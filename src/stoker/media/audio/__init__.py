"""Sounds: WAV in place, most others through soundfile, and AAC through PyAV."""
