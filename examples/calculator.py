"""A calculator as a tool, for GSM8K and other questions that have a number as their answer.

rlpack train algorithm=grpo model.name=Qwen/Qwen3-1.7B data.path=gsm8k.jsonl \
  rollout.environment=examples/calculator.py:Calculator rollout.max_new_tokens=1024
"""

import ast
import json
import operator
import re
from fractions import Fraction

import rlpack
from rlpack.data.rewards import gsm8k

TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
LONGEST_EXPRESSION = 200
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
SCHEMA = {
    "name": "calculate",
    "description": "Work out an expression of numbers, + - * / and brackets.",
    "parameters": {
        "type": "object",
        "properties": {"expression": {"type": "string"}},
        "required": ["expression"],
    },
}


class Calculator(rlpack.Environment):
    tools = ({"type": "function", "function": SCHEMA},)

    def reply(self, response):
        calls = TOOL_CALL.findall(response)
        if not calls:
            return None
        return [{"role": "tool", "content": result_of(call)} for call in calls]

    def reward(self, response):
        return gsm8k("", response, self.answer)


def result_of(call):
    """A mistake of the model's is an answer that it can learn from, and no error of the run."""
    try:
        expression = json.loads(call)["arguments"]["expression"]
        if len(expression) > LONGEST_EXPRESSION:
            return "error: the expression is too long"
        return f"{float(value_of(ast.parse(expression.strip(), mode='eval').body)):.12g}"
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SyntaxError,
        ArithmeticError,
    ) as error:
        return f"error: {error}"


def value_of(node):
    """Never `eval`, which would run whatever the model wrote."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(operand))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(left), value_of(right))
    raise ValueError("only numbers, + - * / and brackets are allowed")
