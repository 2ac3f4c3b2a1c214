"""Colors shared by the reports and the visualizations."""

# Each is dark enough as a background for white text, and as a thin line on white.
COLORS = (
    "#2563eb",
    "#ea580c",
    "#059669",
    "#c026d3",
    "#a16207",
    "#0891b2",
    "#dc2626",
    "#6d28d9",
    "#65a30d",
    "#be185d",
)
TEXT_COLOR, MUTED_TEXT_COLOR, GRID_COLOR = "#111827", "#5b6472", "#e5e7eb"


def get_color(index: int) -> str:
    """Return a hex color, cycling through `COLORS`."""
    return COLORS[index % len(COLORS)]
