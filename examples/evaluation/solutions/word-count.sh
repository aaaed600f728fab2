sed -i.old 's|split(" ")|split()|' words.py
rm words.py.old
