"""The `csv` source. Its cursor is (byte offset, row number); rows are numbered from 1, as in a spreadsheet.

`dialect` and `rows` find the row boundaries, because pyarrow accepts misplaced quotes silently and reports no
offset to resume at. `cells` then parses the rows with pyarrow; `long_cells` is a fast path for rows of text.
"""
