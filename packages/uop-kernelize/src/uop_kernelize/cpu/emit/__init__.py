"""From a nest and its schedule to statements. The schedule has made every choice already."""
