# The frozen plugin's tests need it installed, so test_scaffold.py runs them in a process of their own.
collect_ignore = ["omnizoo-frozen"]
