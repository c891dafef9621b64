"""What a job found: result.json for programs, and one self-contained HTML page for people."""

from cbctkit.reports.charts import curve_figure, orbit_figure
from cbctkit.reports.page import Figure, Summary, write_report, write_result
from cbctkit.reports.planes import Planes

__all__ = ["Figure", "Planes", "Summary", "curve_figure", "orbit_figure", "write_report", "write_result"]
