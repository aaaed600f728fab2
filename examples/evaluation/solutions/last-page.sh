sed -i.old 's|len(items) // per_page|(len(items) + per_page - 1) // per_page|' pages.py
rm pages.py.old
