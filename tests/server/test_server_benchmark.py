from proving import run_python


def test_it_times_all_three_ways():
    code = """
import sys
from benchmarks import __main__, server
server.WORKLOAD = server.WORKLOAD._replace(lengths=[5, 9], counts=[4, 7])
server.LLM.warm_up = lambda llm: None
sys.argv[1:] = ["server", "--device", "cpu", "--rounds", "1"]
sys.exit(__main__.main())
"""
    assert "streamed / generate" in run_python(code)
