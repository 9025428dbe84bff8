from rdk import Corpus
from rdk.corpus.sources import Reader


def read(source, by_line=False, **options):
    reader = Reader(Corpus([source], **options), by_line=by_line)
    contents = [document.content for document in reader.streams()[0].documents]
    reader.report()
    return contents


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name
