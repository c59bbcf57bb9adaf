"""Write the index that `spillover card` looks architectures up in. Run it after upgrading timm."""

import csv

from spillover.models.identifying import INDEX, known_names, outline, signature

if __name__ == "__main__":
    rows = [(name, *signature(outline(name))) for name in known_names()]
    with INDEX.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
