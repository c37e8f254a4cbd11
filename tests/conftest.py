import signal

# A shell starts background jobs with Ctrl-C ignored. The tests of Ctrl-C, and their child processes, need it.
signal.signal(signal.SIGINT, signal.default_int_handler)
