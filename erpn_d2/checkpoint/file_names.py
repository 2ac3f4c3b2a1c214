"""The files of a run directory."""

CONFIG_FILE = "config.yaml"
LATEST_CONFIG_FILE = "config_latest.yaml"  # of LATEST_CHECKPOINT, while a finished run is extended
DIGESTS_FILE = "training_images.bin"
RECORD_FILE = "run.json"
FINAL_CHECKPOINT = "model_final.pth"
LATEST_CHECKPOINT = "model_latest.pth"
LAST_CHECKPOINT_FILE = "last_checkpoint"  # Detectron2's; it holds a checkpoint's file name
RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
METRICS_FILE = "metrics.json"
LOG_FILE = "log.txt"
MATCHES_FILE = "matches.npz"
DETECTIONS_FILE = "coco_instances_results.json"
PROPOSALS_FILE = "box_proposals.pkl"

# What the evaluation of FINAL_CHECKPOINT writes.
EVALUATION_FILES = RESULTS_FILE, REPORT_FILE, MATCHES_FILE, DETECTIONS_FILE, PROPOSALS_FILE
