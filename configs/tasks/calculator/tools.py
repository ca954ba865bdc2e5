"""A calculator for the model, and a short form of call that a very small model can write."""

import ast
import operator
import re
from fractions import Fraction

import verl_lite

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


@verl_lite.function_tool
def calculator(expression: str) -> str:
    """Work out an arithmetic expression exactly.

    Args:
        expression: Numbers with + - * / and parentheses, such as (12 + 3.5) * 4.
    """
    try:
        result = evaluate(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError) as error:
        return f"Error: {error}"
    return str(result.numerator if result.denominator == 1 else float(result))


def evaluate(node: ast.expr) -> Fraction:
    """The model's text is never run as code."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -evaluate(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](evaluate(left), evaluate(right))
    raise ValueError("only numbers, + - * / and parentheses are allowed")


@verl_lite.register_tool_parser("brackets")
def brackets(text: str) -> list[dict]:
    return [{"name": "calculator", "arguments": {"expression": found}} for found in re.findall(r"\[([^\[\]]+)\]", text)]
