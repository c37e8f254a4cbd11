"""Batch jobs: `inputs` reads `Job`s, `answering` turns them into `Result`s, and `output` writes those and resumes."""
