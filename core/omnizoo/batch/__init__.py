"""Batch jobs: `inputs` reads `Job`s, `answering` or `on_ray` makes `Result`s, and `output` writes and resumes."""
