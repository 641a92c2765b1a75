"""The search loop and its algorithms. Works alone, on any model."""
