"""Table and Column, the steps that they share with streams, and `open`."""
