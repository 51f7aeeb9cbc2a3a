"""Parsing CSV, TSV, xlsx, Parquet and JSON files into columns of text."""
