"""`mix`, and how it reads like tables as one."""
