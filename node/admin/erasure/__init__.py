"""`glionode erase`: finds a patient's data and deletes it from files and databases."""
