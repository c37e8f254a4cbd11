"""Speech to text, made of ordinary requests: one recording is followed window by window."""

from omnizoo.transcription.order import Order
from omnizoo.transcription.recording import open_sound
from omnizoo.transcription.running import in_threads, stream, transcribe

__all__ = ["Order", "in_threads", "open_sound", "stream", "transcribe"]
