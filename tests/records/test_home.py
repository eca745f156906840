import platformdirs

from crosstune.records.home import home
from crosstune.records.store import Store


def test_the_default_store_is_created_under_crosstune_home(tmp_path, monkeypatch):
    folder = tmp_path / "not yet" / "é?#%20"
    monkeypatch.setenv("CROSSTUNE_HOME", str(folder))
    with Store() as store:
        assert store.path.parent == folder
        assert store.path.is_file()


def test_an_empty_variable_means_the_user_data_folder(monkeypatch):
    monkeypatch.setenv("CROSSTUNE_HOME", "")
    assert home() == platformdirs.user_data_path("crosstune", appauthor=False)
