from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK_PATH = Path(__file__).parents[1] / "examples" / "store_to_model.ipynb"


def test_notebook_trains_from_a_store_and_draws_its_curves(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code_cells[0].source += "\nROW_COUNT, HIDDEN_SIZES = 20_000, (32,)"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    fit_cell = next(cell for cell in code_cells if ".fit(" in cell.source)
    displays = [output.data for output in fit_cell.outputs if output.output_type == "display_data"]
    assert [sorted(data) for data in displays] == [["text/plain"], ["image/png"]]  # each is updated in place
    assert "rows/s" in displays[0]["text/plain"]
    assert float(code_cells[-1].outputs[-1].text.split()[1]) > 0.75
