"""Inputs shared by the report tests."""

# Strings that HTML, Jinja, mathtext, Matplotlib's legend, a font or the layout could mishandle.
SPECIAL_STRINGS = [
    "<script>document.title='ran'</script>",
    '"><img src=x onerror="document.title=1">',
    "</style></title></svg><marquee>",
    r"$\frac{a$ and $x^2$",
    "_hidden from legends",
    "{{ 7 * 7 }} &amp; {% raw %}",
    "猫 кошка قطة 🐈",
    "W" * 200,
]
