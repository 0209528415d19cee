"""Models, references and measurements that the tests share."""
