"""Files as blocks of cells."""
