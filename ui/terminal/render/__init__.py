"""Rendering: data in, styled rows out. Nothing here touches the terminal."""
