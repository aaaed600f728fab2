"""How things look: data in, styled rows out."""
