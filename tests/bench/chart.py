"""One bar for each figure, as a share of its target."""

from html import escape

LEFT, FULL, ROW = 270, 330, 24


def svg(figures):
    shares = [(figure.name, max(figure.share_of_target, 0)) for figure in figures if figure.share_of_target]
    width, height = LEFT + FULL * max(1, *(share for _, share in shares)) + 60, ROW * (len(shares) + 1) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT + FULL}" y="16" text-anchor="end">share of the target; less is better</text>',
        f'<path d="M{LEFT + FULL} {ROW}V{height}" stroke="gray" stroke-dasharray="4"/>',
    ]
    for row, (name, share) in enumerate(shares, 1):
        top, colour = ROW * row + 4, "#3a7ca5" if share <= 1 else "#d1495b"
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{FULL * share:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{LEFT + FULL * share + 6:.0f}" y="{top + 13}">{share:.0%}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
