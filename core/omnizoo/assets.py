"""vLLM's sample files are not served here, so importing this says what to pass instead."""

raise ImportError(
    "omnizoo has no sample files. In place of ImageAsset(...).pil_image, VideoAsset(...).np_ndarrays and "
    'AudioAsset(...).audio_and_sample_rate, pass a path or URL of your own, as in {"image": "photo.jpg"}. To decode '
    "one first, use fetch_image, fetch_video or fetch_audio from omnizoo.multimodal.utils."
)
