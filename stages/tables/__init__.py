"""Sources and stages that work on Arrow columns. pyarrow is imported only when one of them is built."""
