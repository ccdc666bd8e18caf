"""pass@k, intervals and the paper's theory. Arrays go in and arrays come out."""
