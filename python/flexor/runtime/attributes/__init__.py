"""Finds and restores what training changes in plain attributes, which no `state_dict` holds."""
