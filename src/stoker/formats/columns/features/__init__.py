"""What Hugging Face declares for the columns of Parquet files, Arrow files and datasets."""
