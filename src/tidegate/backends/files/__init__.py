"""CSV, TSV, JSON Lines and Parquet files, local or on S3, as a source.

store → ledger → text → header, delimited | jsonlines | parquet → spool, forms → columns → stream → source
"""

from tidegate.backends.files.source import Files as connect

__all__ = ["connect"]
