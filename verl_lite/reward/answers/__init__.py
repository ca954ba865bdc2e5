"""Compares mathematical answers by value. Text is cut into tokens, parsed and evaluated, and never run as code.

math-verify is not used because its parser drops what it does not know: it reads `31_7` as 31, and `east` as a product.
"""
