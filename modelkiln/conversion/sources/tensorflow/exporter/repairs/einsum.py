"""tf2onnx's optimiser crashes on an equation with an ellipsis, so it is spelled out."""

import string

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs


@repairs("Einsum")
def einsum(site: Site) -> None:
    equation = site.attribute("equation")
    if "..." in equation and all(site.shape(name) is not None for name in site.inputs):
        left, _, right = equation.partition("->")
        terms = left.split(",")
        counts = [site.rank(name) - len(term.replace("...", "")) for name, term in zip(site.inputs, terms, strict=True)]
        spare = "".join(letter for letter in string.ascii_lowercase if letter not in equation.lower())[: max(counts)]
        spelled = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
        site.node.set_attr("equation", f"{','.join(spelled)}->{right.replace('...', spare)}")
    site.as_stock()
