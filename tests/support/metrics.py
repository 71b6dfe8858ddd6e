"""Reading the lab operator's metrics."""

import urllib.request


def scrape(lab):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{lab.site.forwarded('metrics')}/metrics", timeout=30) as answer:
        return answer.read().decode()
