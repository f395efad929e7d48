"""What everything else stands on. Import its modules one by one: `names` must load no torch."""
