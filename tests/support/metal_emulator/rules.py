"""What Metal 3.1 forbids and C++14 allows. Each function raises `SyntaxError`, as torch does for Apple's compiler."""

import graphlib
import re
from dataclasses import dataclass, field

_FORBIDDEN_WORDS = re.compile(r"\b(double|long\s+long|goto|virtual|new|delete|throw|try|register|vertex|fragment)\b")
_NODE = re.compile(r"^([ |`-]*)(\w+)(.*)$", re.MULTILINE)
_ADDRESS_SPACE = re.compile(r"\b(address_space|device|threadgroup)\b")
_FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl"}


def check_text(source):
    """On preprocessed source."""
    if word := _FORBIDDEN_WORDS.search(re.sub(r'".*?"', "", source)):
        raise SyntaxError(f"'{word[1]}' is reserved or not supported in Metal")


@dataclass
class Node:
    kind: str
    text: str
    children: list["Node"] = field(default_factory=list)

    @property
    def type(self):
        quoted = re.search("'(.*?)'", self.text)
        return quoted[1] if quoted else ""

    @property
    def name(self):
        return self.text.partition(" '")[0].rpartition(" ")[2]

    def has(self, kind):
        return any(child.kind == kind for child in self.children)


def check_syntax_tree(dump, kernels):
    """On the output of `clang -ast-dump`."""
    path = [Node("", "")]
    for indent, kind, text in _NODE.findall(dump):
        del path[len(indent) // 2 + 1 :]
        path[-1].children.append(node := Node(kind, text))
        path.append(node)
    _check_node(path[0], None, False, kernels)


def _check_node(node, function, instantiated, kernels):
    if node.kind.endswith("Decl") and (" implicit " in node.text or node.name.startswith("emulator_")):
        return
    if node.kind in _FUNCTIONS:
        function = node
    instantiated = instantiated or (node.kind.endswith("Decl") and node.has("TemplateArgument"))
    if node.kind.endswith("CastExpr"):
        _check_cast(node)
    elif node.kind == "LambdaExpr":
        raise SyntaxError("lambdas need Metal 3.2")
    elif node.kind in ("VarDecl", "ParmVarDecl", "FieldDecl") and not instantiated:
        _check_variable(node, function)
    elif "'threadgroup_variable'" in node.text and (function is None or function.name not in kernels):
        raise SyntaxError("threadgroup variables can be declared only in kernel functions")
    for child in node.children:
        _check_node(child, function, instantiated, kernels)


def _check_cast(cast):
    if "<AddressSpaceConversion>" in cast.text:
        raise SyntaxError(f"a cast to '{cast.type}' changes the address space")
    if "<BitCast>" in cast.text and "*" not in cast.type:
        raise SyntaxError(f"clang would reinterpret the bits in this cast: write {cast.type}(...) to convert")
    if cast.kind == "ImplicitCastExpr" and re.search("'(bfloat|__bf16)' <FloatingCast>$", cast.text):
        raise SyntaxError("a conversion to bfloat must be explicit")


def _check_variable(variable, function):
    points = re.search(r"[*&](const)?$|\([*&]\)", variable.type) and not variable.type.startswith("auto")
    if points and not _ADDRESS_SPACE.search(variable.text) and not variable.has("UnusedAttr"):
        raise SyntaxError(f"'{variable.name}' is a pointer or a reference, so it needs an address space")
    lasts = variable.kind == "VarDecl" and (function is None or " static" in variable.text)
    if lasts and "address_space(2)" not in variable.text:
        raise SyntaxError(f"'{variable.name}' is global or static, so it must be in the constant address space")


def check_calls(ir):
    """On unoptimized LLVM IR, where every call still stands."""
    bodies = re.findall(r"^define .*?@([\w.$]+)\((.*?)^}", ir, re.MULTILINE | re.DOTALL)
    calls = {name: re.findall(r"\bcall .*?@([\w.$]+)\(", body) for name, body in bodies}
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as cycle:
        raise SyntaxError(f"recursion is not supported in Metal: {' calls '.join(cycle.args[1])}") from None
