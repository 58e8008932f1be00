"""The kinds of random case, one module for each family of operators."""
