def write_report(folder, events, result): pass
