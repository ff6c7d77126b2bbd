"""What users hold: Table, Column and Stream, and the functions that open them."""
