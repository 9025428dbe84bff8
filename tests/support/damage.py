def zero_half(file):
    """Damage that keeps the file's length, and its header."""
    content = file.read_bytes()
    quarter = len(content) // 4
    file.write_bytes(content[:quarter] + bytes(2 * quarter) + content[3 * quarter :])
