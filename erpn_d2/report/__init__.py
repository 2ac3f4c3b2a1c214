"""Self-contained HTML reports, and visualization of detections."""

from .comparison import Contender, write_comparison
from .drawing import draw_detections
from .recorder import DetectionRecorder
from .run import write_report

__all__ = ["Contender", "DetectionRecorder", "draw_detections", "write_comparison", "write_report"]
