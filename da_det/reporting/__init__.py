"""The results that commands write: verdicts, pages, drawings and model files."""
